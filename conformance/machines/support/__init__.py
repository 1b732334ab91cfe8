"""What every machine is built on."""
