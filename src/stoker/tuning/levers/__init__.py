"""The levers, one in each module. A module's name is the lever's name in `tune.json`, and a new one is found here."""
