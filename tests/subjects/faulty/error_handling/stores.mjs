// Stores that mishandle a failed system call. foreign_stores.py gives the clause that rejects each.

import fs from "node:fs";

import { FileResults, SqliteResults } from "../../correct/drivers.mjs";

export class RejectionMeansAbsent extends FileResults {
  get(ref) {
    return super.get(ref).catch(() => undefined);
  }
}

export class AnyLinkErrorMeansDuplicate extends FileResults {
  link(source, target) {
    return fs.promises.link(source, target).catch(() => {});
  }
}

export class IgnoresTheCountOfWriteSync extends FileResults {
  get(ref) {
    return super.get(ref).catch((error) => {
      if (!(error instanceof SyntaxError)) throw error;
    });
  }

  writeFile(file, text) {
    const descriptor = fs.openSync(file, "w");
    try {
      fs.writeSync(descriptor, text);
    } finally {
      fs.closeSync(descriptor);
    }
  }
}

export class AnySqliteErrorMeansDuplicate extends SqliteResults {
  put(ref, text) {
    try {
      super.put(ref, text);
    } catch (error) {
      if (error.code !== "ERR_SQLITE_ERROR") throw error;
    }
  }
}
