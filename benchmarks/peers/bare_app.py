"""The least that a web app imports to use such a stack: a Celery app, settings and one table."""

from celery import Celery
from pydantic_settings import BaseSettings
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Settings(BaseSettings):
    redis_url: str | None = None


class Base(DeclarativeBase):
    pass


class Job(Base):
    __tablename__ = "jobs"

    id: Mapped[int] = mapped_column(primary_key=True)
    prompt: Mapped[str]


app = Celery("bare")
