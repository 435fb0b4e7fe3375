"""Who may do what: roles, tokens, and the log of what they did."""
