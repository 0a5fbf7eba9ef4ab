"""What shows a fleet: OpenAPI, monitoring, `inferfleet status` and the page. They share one fleet."""
