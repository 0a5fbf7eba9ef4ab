"""Submits and follows jobs over HTTP, and looks at what NATS holds of them."""

import asyncio
import json

import nats

from support.callers import body_of
from support.waiting import PATIENCE

ASYNC = {"prefer": "respond-async"}


class JobCaller:
    def __init__(self, fleet, key=None, port=None):
        self._fleet, self._port = fleet, port
        self._headers = {"authorization": f"Bearer {key}"} if key else {}

    def call(self, method, path, body=None, headers=None):
        return self._fleet.request(method, path, body, self._headers | (headers or {}), self._port, 2 * PATIENCE)

    def post(self, path, body, headers=None):
        return self.call("POST", path, body, ASYNC | (headers or {}))

    def submit(self, model="puppet", request_id="", value=1.0, headers=None, width=1, **parameters):
        """Returns the id of a job for a puppet model."""
        body = {**body_of(value, width=width, **parameters), "id": request_id}
        response = self.post(f"/v2/models/{model}/infer", body, headers)
        assert response.status == 202, response.content
        return response.json["id"]

    def record(self, job):
        return self.call("GET", f"/v2/jobs/{job}").json

    def end_of(self, job):
        return self.call("GET", f"/v2/jobs/{job}", headers={"prefer": f"wait={PATIENCE}"}).json

    def result(self, job, headers=None):
        return self.call("GET", f"/v2/jobs/{job}/result", headers={"prefer": f"wait={PATIENCE}", **(headers or {})})

    def cancel(self, job):
        return self.call("POST", f"/v2/jobs/{job}/cancel").json

    def delete(self, job):
        assert self.call("DELETE", f"/v2/jobs/{job}").status == 204


def job_streams(fleet):
    """The state of each stream that is for jobs."""

    async def ask():
        async with await nats.connect(fleet.nats_url) as connection:
            return json.loads((await connection.request("$JS.API.STREAM.LIST", b"", PATIENCE)).data)["streams"]

    return {one["config"]["name"]: one["state"] for one in asyncio.run(ask()) if "-job" in one["config"]["name"]}


def stored_messages(fleet):
    return sum(state["messages"] for state in job_streams(fleet).values())
