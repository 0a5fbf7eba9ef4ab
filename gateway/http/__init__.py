"""KServe v2 and the fleet's own routes, as an application on the server in `server/`."""
