"""The APIs that clients speak. Each translates its requests to one Job."""
