"""What the tests of credentials, ADLS and S3 share."""

OAUTH = "fs.azure.account.oauth2"


def principal(host, server, client_id="app", secret="first-secret", version="", **settings):
    """Registers a service principal, and returns the settings that sign in as it."""
    server.principal(client_id, secrets=[secret], **settings)
    return {
        f"{OAUTH}.client.id": client_id,
        f"{OAUTH}.client.secret": host.secret("kv", client_id, secret),
        f"{OAUTH}.client.endpoint": f"{server.tls_url}/tenant/oauth2{version}/token",
    }


def options(config):
    return [word for key, value in config.items() for word in ("--config", f"{key}={value}")]


def try_mount(host, container, config, *more, name="data", status=0):
    """All that `mount` prints. A refusal must leave no mount behind."""
    before = host.json("mounts")
    command = ["mount", container.source, f"/mnt/{name}", "--endpoint", container.endpoint]
    done = host.run(*command, *options(config), *more, status=status)
    assert status == 0 or host.json("mounts") == before
    return done.stdout + done.stderr
