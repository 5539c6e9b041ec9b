"""Sites that train on their own data: reading it, keeping it private, and what a site stores."""
