"""The generated token's file, browser sessions, and the access policy of a server that is not on loopback."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request

from cil.runtime.server import credentials as credentials_module
from cil.runtime.server.auth import AccessPolicy
from cil.runtime.server.config import ServerConfig
from cil.runtime.server.credentials import Credentials
from cil.runtime.server.errors import HttpError

OTHER_TOKEN = "a-token-that-someone-else-knows"


@pytest.fixture
def create_credentials(tmp_path):
    def create_for_state(state_name="shop.state.db", **options):
        config = ServerConfig(**{"credentials_directory": tmp_path / "servers"} | options)
        return Credentials(config, tmp_path / state_name)

    return create_for_state


def make_request(method, path, **headers):
    header_list = [(name.encode(), value.encode()) for name, value in ({"host": "localhost"} | headers).items()]
    return Request({"type": "http", "method": method, "path": path, "query_string": b"", "headers": header_list})


def test_generated_token_is_stored_in_an_owner_only_file(create_credentials):
    previous_umask = os.umask(0)
    try:
        credentials = create_credentials()
    finally:
        os.umask(previous_umask)
    assert credentials.token_path.read_text().strip() == credentials.token
    assert stat.S_IMODE(credentials.token_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(credentials.token_path.parent.stat().st_mode) == 0o700


def test_servers_that_start_concurrently_agree_on_one_token(create_credentials):
    with ThreadPoolExecutor(8) as pool:
        tokens = set(pool.map(lambda _: create_credentials().token, range(8)))
    assert tokens == {create_credentials().token}


def test_each_state_and_its_read_only_replicas_have_separate_tokens(create_credentials):
    servers = [create_credentials(), create_credentials(read_only=True), create_credentials("door.state.db")]
    assert len({credentials.token for credentials in servers}) == 3
    assert create_credentials(read_only=True).token == servers[1].token


def test_servers_with_one_configured_token_have_separate_cookies(create_credentials):
    shop = create_credentials(token=OTHER_TOKEN)
    door = create_credentials("door.state.db", token=OTHER_TOKEN)
    assert shop.cookie_name != door.cookie_name


def test_configured_token_is_not_written_to_disk(create_credentials, tmp_path):
    assert create_credentials(token=OTHER_TOKEN).token_path is None
    assert list(tmp_path.iterdir()) == []


def make_file_readable(path):
    path.chmod(0o644)


def make_directory_writable(path):
    path.parent.chmod(0o777)


def replace_with_symlink(path):
    path.symlink_to(path.rename(path.with_name("target")))


def change_file_owner(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file to another user")
    os.chown(path, 65534, 65534)


@pytest.mark.parametrize(
    "tamper", [make_file_readable, make_directory_writable, replace_with_symlink, change_file_owner]
)
def test_token_file_that_another_user_could_read_or_write_is_not_trusted(create_credentials, tamper):
    path = create_credentials().token_path
    path.write_text(OTHER_TOKEN)
    tamper(path)
    credentials = create_credentials()
    assert not credentials.verify_token(OTHER_TOKEN)
    assert credentials.warning.code == "token_not_saved"
    assert path.read_text() == OTHER_TOKEN


@pytest.mark.parametrize("create_file", [os.mkfifo, os.mkdir, lambda path: path.touch(0o600)])
def test_token_path_that_holds_no_token_gives_a_temporary_token(create_credentials, create_file):
    path = create_credentials().token_path
    path.unlink()
    create_file(path)
    credentials = create_credentials()
    assert not credentials.verify_token("")
    assert credentials.warning.fields["path"] == str(path)


def test_sessions_work_in_memory_without_a_writable_directory(create_credentials, tmp_path):
    (tmp_path / "servers").touch()
    credentials = create_credentials()
    session_id = credentials.create_session()
    assert credentials.token_path is None
    assert credentials.verify_session(session_id)
    credentials.revoke_session(session_id)
    assert not credentials.verify_session(session_id)


def test_new_token_ends_every_session(create_credentials):
    credentials = create_credentials()
    session_id = credentials.create_session()
    assert create_credentials().verify_session(session_id)
    credentials.token_path.unlink()
    assert not create_credentials().verify_session(session_id)


def test_session_expires_on_the_server(create_credentials, monkeypatch):
    credentials = create_credentials()
    session_id = credentials.create_session()
    monkeypatch.setattr(credentials_module, "SESSION_LIFETIME_SECONDS", -1)
    assert not credentials.verify_session(session_id)


def test_number_of_session_files_is_bounded(create_credentials, monkeypatch):
    monkeypatch.setattr(credentials_module, "MAX_SESSION_COUNT", 2)
    credentials = create_credentials()
    session_ids = [credentials.create_session() for _ in range(5)]
    assert sum(map(credentials.verify_session, session_ids)) == 2


@pytest.mark.parametrize(("method", "path"), [("POST", "/v1/classify"), ("GET", "/metrics"), ("GET", "/v2")])
def test_generated_token_is_required_for_classification_on_other_addresses(create_credentials, method, path):
    credentials = create_credentials(host="0.0.0.0")
    policy = AccessPolicy(ServerConfig(host="0.0.0.0"), credentials)
    policy.authorize_request(make_request(method, path, authorization=f"Bearer {credentials.token}"))
    with pytest.raises(HttpError) as error:
        policy.authorize_request(make_request(method, path))
    assert error.value.code == "token_required"
