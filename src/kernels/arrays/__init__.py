"""Arrays and their memory, and launching a kernel on them."""
