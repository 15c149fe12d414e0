"""Makes the tables, and two shops to try. Each user's key is their name and "-key"."""

import asyncio
from pathlib import Path

from roundel.hosting import Caller

from .desk import articles, host
from .tables import Base, Order, Shop, User, digest, engine, sessions


def user(name: str, shop: str, is_supervisor: bool = False) -> User:
    return User(id=name, shop=shop, key_digest=digest(f"{name}-key"), is_supervisor=is_supervisor)


async def seed() -> None:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    shops = [
        Shop(id="acme", instructions="You answer for Acme. Be brief.", refund_limit=100, monthly_budget=50),
        Shop(id="globex", instructions="You answer for Globex. Be formal.", refund_limit=500, monthly_budget=5),
    ]
    users = [user("ada", "acme"), user("sue", "acme", True), user("gus", "globex"), user("sam", "globex", True)]
    orders = [
        Order(id=1001, user="ada", item="rocket skates", dollars=120),
        Order(id=1002, user="ada", item="anvil", dollars=80),
        Order(id=2001, user="gus", item="hammock", dollars=160),
    ]
    for rows in (shops, users, orders):
        async with sessions.begin() as db:
            db.add_all(rows)
    await engine.dispose()
    for shop in ("acme", "globex"):
        await articles.of(Caller("", shop)).add(Path(__file__).parent / "articles" / shop)
    await host.store.aclose()


if __name__ == "__main__":
    asyncio.run(seed())
