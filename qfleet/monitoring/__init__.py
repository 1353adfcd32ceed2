"""`qfleet monitor`: Grafana dashboards, Prometheus alert rules, and the two servers."""
