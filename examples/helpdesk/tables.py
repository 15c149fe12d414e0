"""The help desk's own database. Roundel keeps conversations and usage in another."""

import os
from hashlib import sha256

from sqlalchemy import ForeignKey
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

engine = create_async_engine(os.environ.get("HELPDESK_DATABASE", "sqlite+aiosqlite:///helpdesk.db"))
sessions = async_sessionmaker(engine, expire_on_commit=False)


class Base(DeclarativeBase):
    pass


class Shop(Base):
    """A tenant, and its settings. Amounts are whole dollars."""

    __tablename__ = "shops"
    id: Mapped[str] = mapped_column(primary_key=True)
    instructions: Mapped[str]
    refund_limit: Mapped[int]
    monthly_budget: Mapped[int]


class User(Base):
    __tablename__ = "users"
    id: Mapped[str] = mapped_column(primary_key=True)
    shop: Mapped[str] = mapped_column(ForeignKey(Shop.id))
    key_digest: Mapped[str] = mapped_column(unique=True)
    is_supervisor: Mapped[bool] = mapped_column(default=False)


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    user: Mapped[str] = mapped_column(ForeignKey(User.id))
    item: Mapped[str]
    dollars: Mapped[int]
    status: Mapped[str] = mapped_column(default="being packed")
    is_refunded: Mapped[bool] = mapped_column(default=False)


class Export(Base):
    """A job. `csv` is None until it is done."""

    __tablename__ = "exports"
    id: Mapped[int] = mapped_column(primary_key=True)
    user: Mapped[str] = mapped_column(ForeignKey(User.id))
    later_id: Mapped[str]
    csv: Mapped[str | None]
    is_reported: Mapped[bool] = mapped_column(default=False)


def digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()
