"""A policy in other people's trainers. Each module imports its own library, so this one imports none."""
