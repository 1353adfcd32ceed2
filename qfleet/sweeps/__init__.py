"""`qfleet sweep`: expansion of a sweep file into runs, resource allocation, and execution."""
