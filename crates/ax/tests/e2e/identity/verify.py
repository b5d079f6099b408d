"""Verifies a token as a service would that knows only the issuer's URL, and prints its claims."""

import json
import sys
import urllib.request

import jwt

issuer, audience, token = sys.argv[1:]
with urllib.request.urlopen(f"{issuer}/.well-known/openid-configuration") as response:
    provider = json.load(response)
key = jwt.PyJWKClient(provider["jwks_uri"]).get_signing_key_from_jwt(token)
algorithms, required = provider["id_token_signing_alg_values_supported"], ["exp", "iat", "sub"]
print(json.dumps(jwt.decode(token, key, algorithms, {"require": required}, audience=audience, issuer=issuer)))
