"""Tables: reading them, deciding what each column is, and encoding rows."""
