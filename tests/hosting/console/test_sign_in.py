"""Signing in to the console with tokens whose issuer publishes its keys on loopback."""

import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from playwright.async_api import expect
from starlette.responses import JSONResponse

from roundel import as_agent
from roundel.hosting import Host, Jwt
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient
from tests.hosting.console.back_office import READ, WRITE, link, rows
from tests.hosting.console.driving import button, opened, say, sign_in
from tests.support.serving import serve

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]

KEY = ec.generate_private_key(ec.SECP256R1())
PUBLISHED = {"keys": [jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "one"}]}


async def test_a_customer_and_staff_sign_in_and_an_expired_token_loses_no_reply(page):
    def token(user, *scopes, tenant="acme", key=KEY, seconds=600):
        claims = {"iss": issuer, "aud": "desk", "exp": time.time() + seconds, "sub": user, "org_id": tenant}
        return jwt.encode(claims | {"scope": " ".join(scopes)}, key, "ES256", {"kid": "one"})

    page.expected.append("401")
    async with serve(JSONResponse(PUBLISHED), lifespan="off") as issuer:
        auth = Jwt(jwks_url=issuer, issuer=issuer, audience="desk", algorithms=["ES256"], tenant_claim="org_id")
        host = Host(auth=auth, store=MemoryStore(), drain_seconds=0)
        host.map_agui("/support", as_agent(ScriptedClient(otherwise="It has shipped."), name="support"))
        host.map_admin()
        host.map_console()
        async with opened(page, host):
            await sign_in(page, token("ada", key=ec.generate_private_key(ec.SECP256R1())))
            await expect(page.get_by_text("That key or token was not accepted.")).to_be_visible()
            await sign_in(page, token("ada", "openid"))
            await say(page, "Where is my parcel?")
            await expect(page.get_by_text("It has shipped.").first).to_be_visible()
            await expect(link(page, "All conversations")).to_have_count(0)
            await button(page, "Sign out").click()

            await sign_in(page, token("sam", READ, tenant="globex"))
            await link(page, "All conversations").click()
            await expect(page.get_by_text("There are no conversations yet.")).to_be_visible()
            await button(page, "Sign out").click()

            await sign_in(page, token("sue", READ, WRITE))
            await link(page, "All conversations").click()
            await rows(page).click()
            await button(page, "Take over").click()
            await page.get_by_label("Reply").fill("Sue here.")

            async def as_if_an_hour_had_passed(route):
                expired = {"authorization": f"Bearer {token('sue', READ, WRITE, seconds=-3000)}"}
                await route.continue_(headers=route.request.headers | expired)

            await page.route("**/say*", as_if_an_hour_had_passed, times=1)
            await button(page, "Send").click()
            await expect(page.locator(".badge[role=status]")).to_have_text("Signed out")
            await sign_in(page, token("sue", READ, WRITE))
            await expect(page.get_by_role("region", name="Messages").get_by_text("Sue here.")).to_have_count(1)
            await expect(page.get_by_label("Reply")).to_have_value("")
