"""The environment families and the interfaces that they implement."""
