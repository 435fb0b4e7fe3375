"""What the server does. REST, the pages and the command line all call these, and they check access."""
