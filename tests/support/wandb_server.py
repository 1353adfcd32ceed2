"""A mock of the W&B server on loopback, for the real client. It stores each run's uploads."""

import gzip
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class ServerRun:
    """The data that the server has received for one run."""

    history: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    config: str = "{}"

    @property
    def rows(self):
        """The history without the client's internal keys."""
        rows = map(json.loads, self.history)
        return [{name: value for name, value in row.items() if not name.startswith("_")} for row in rows]


class WandbServer(ThreadingHTTPServer):
    """Serves requests from a background thread until `close`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs: dict[str, ServerRun] = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        """Stop the server."""
        self.shutdown()
        self.server_close()

    def handle_query(self, query, variables):
        """Return the `data` of the response to the GraphQL `query`."""
        entity = {"id": "e", "name": "team"}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            bucket = run and {
                "id": variables["name"],
                "name": variables["name"],
                "historyLineCount": len(run.history),
                "historyTail": json.dumps(run.history[-1:]),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": run.config,
                "tags": run.tags,
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"id": "p", "name": "p", "entity": entity, "bucket": bucket}}
        if "upsertBucket" in query:
            run = self.runs.setdefault(name := variables.get("name") or variables["id"], ServerRun())
            run.tags, run.config = variables.get("tags") or run.tags, variables.get("config") or run.config
            bucket = {"id": name, "name": name, "project": {"id": "p", "name": "p", "entity": entity}}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.history)}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        response = {}
        if self.path.endswith("/graphql"):
            response["data"] = self.server.handle_query(request["query"], request.get("variables"))
        elif chunk := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.runs[self.path.split("/")[-2]].history[chunk["offset"] :] = chunk["content"]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *arguments):
        pass
