"""A scripted endpoint on loopback, in a model's place. It speaks just enough of three APIs, and keeps each request."""

import http.server
import json
import threading

SILENCE = object()


def chat_completion(text, calls):
    tool_calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": tool_calls or None}
    return {
        "object": "chat.completion",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


def response(text, calls):
    output = [
        {"type": "function_call", "call_id": f"call_{i}", "name": name, "arguments": json.dumps(arguments)}
        for i, (name, arguments) in enumerate(calls)
    ]
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {"object": "response", "status": "completed", "output": output or [said]}


def message(text, calls):
    uses = [
        {"type": "tool_use", "id": f"call_{i}", "name": name, "input": given} for i, (name, given) in enumerate(calls)
    ]
    return {
        "type": "message",
        "role": "assistant",
        "content": uses or [{"type": "text", "text": text}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


FORMS = {"/v1/chat/completions": chat_completion, "/v1/responses": response, "/v1/messages": message}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.headers.append(self.headers)
        step = self.server.script.pop(0) if self.server.script else 400
        if step is SILENCE:
            self.server.ending.wait()
            return
        if isinstance(step, int):
            status, body = step, {"error": {"message": "the script refuses"}}
        else:
            text, calls = (step, []) if isinstance(step, str) else (None, step)
            status, body = 200, {"id": "scripted", "model": "scripted", **FORMS[self.path](text, calls)}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


class ScriptedEndpoint(http.server.ThreadingHTTPServer):
    """Each step of `script` answers one request: a text, a list of (tool, arguments), an HTTP status, or SILENCE."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.headers = [], [], []
        self.ending = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.ending.set()
        self.shutdown()
        self.server_close()
