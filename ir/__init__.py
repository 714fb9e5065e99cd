"""The intermediate representation: a float graph beside a typed plan. Internal."""
