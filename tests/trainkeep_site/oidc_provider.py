"""An OpenID Connect provider on loopback that signs real ID tokens."""

import base64
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey


def new_key():
    return RSAKey.generate_key(2048, {"kid": "1"})


class Provider(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = new_key()
        self.grants = {}
        self.userinfo = {"sub": "1"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def approve(self, authorization_url, key=None, **claims):
        """Stand in for the person at the provider's page. Returns where it sends them back."""
        asked = dict(parse_qsl(urlsplit(authorization_url).query))
        now = int(time.time())
        usual = {"iss": self.url, "aud": asked["client_id"], "nonce": asked["nonce"], "sub": "1"}
        token = jwt.encode(
            {"alg": "RS256", "kid": "1"},
            {**usual, "iat": now, "exp": now + 600, **claims},
            key or self.key,
        )
        self.grants[asked["code_challenge"]] = token
        return f"{urlsplit(asked['redirect_uri']).path}?code=c&state={asked['state']}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = self.server.url
        if self.path == "/keys":
            return self.answer(KeySet([self.server.key]).as_dict(private=False))
        if self.path == "/userinfo":
            assert self.headers["Authorization"] == "Bearer a"
            return self.answer(self.server.userinfo)
        return self.answer(
            {
                "userinfo_endpoint": f"{url}/userinfo",
                "issuer": url,
                "authorization_endpoint": f"{url}/authorize",
                "token_endpoint": f"{url}/token",
                "jwks_uri": f"{url}/keys",
                "id_token_signing_alg_values_supported": ["RS256"],
            }
        )

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        proof = hashlib.sha256(form["code_verifier"].encode()).digest()
        token = self.server.grants.pop(base64.urlsafe_b64encode(proof).decode().rstrip("="))
        self.answer({"access_token": "a", "token_type": "Bearer", "id_token": token})

    def answer(self, document):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *details):
        pass
