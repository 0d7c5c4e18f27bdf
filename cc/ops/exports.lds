{ local: *; };
