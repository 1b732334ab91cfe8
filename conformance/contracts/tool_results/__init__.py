"""The `tool_results` kind."""
