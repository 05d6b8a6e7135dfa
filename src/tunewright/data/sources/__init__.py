"""From the names in a recipe to rows: the registry, local files and hubs."""
