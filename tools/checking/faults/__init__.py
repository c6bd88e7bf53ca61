"""Where a wrong value comes from. Nothing here runs until the value check has failed."""
