"""Object stores and HTTP servers, through obstore."""
