"""The numpy back end: ops printed as Python source."""
