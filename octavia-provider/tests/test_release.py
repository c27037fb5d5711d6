from importlib import metadata
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from octavia.db import api
from octavia_haproxy_ns import release

MIGRATIONS = ScriptDirectory(str(Path(api.__file__).parent / "migration" / "alembic_migrations"))


@pytest.fixture
def engine(monkeypatch: pytest.MonkeyPatch) -> sa.Engine:
    engine = sa.create_engine("sqlite://")
    monkeypatch.setattr(api, "get_engine", lambda: engine)
    return engine


@pytest.fixture
def migrated(engine: sa.Engine) -> sa.Engine:
    with engine.begin() as connection:
        MigrationContext.configure(connection).stamp(MIGRATIONS, "head")
    return engine


def test_the_installed_release_and_its_schema_are_named(migrated: sa.Engine) -> None:
    assert release.check() == f"Octavia {metadata.version('octavia')}, schema {MIGRATIONS.get_current_head()}"


def test_a_migration_is_noticed_without_a_restart_and_refused_by_name(migrated: sa.Engine) -> None:
    release.check()
    with migrated.begin() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '0123456789ab'"))
    with pytest.raises(release.Unsupported, match="schema 0123456789ab, .* knows fabf4983846b, of Octavia 17 to 19"):
        release.check()


def test_a_database_that_was_never_set_up_is_refused(engine: sa.Engine) -> None:
    with pytest.raises(release.Unsupported, match="has no schema"):
        release.check()


def test_a_later_release_with_a_known_schema_is_accepted(migrated: sa.Engine, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(release, "_installed", lambda package: "20.0.0")
    assert release.check().startswith("Octavia 20.0.0 (not tested with this provider), schema ")
