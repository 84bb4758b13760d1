"""The `prefixroute` command. Each subcommand imports what it needs when it runs, so that all start fast."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from extproc import addresses
from extproc.errors import ConfigError

if TYPE_CHECKING:
    from extproc.config.file import ConfigSource
    from extproc.config.schema import Config

_F = TypeVar("_F", bound=Callable[..., Any])
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_IN_DEMO_EXTRA = {"demo": "fleetsim.demo.command", "simulate": "fleetsim.simulate.command"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), *_IN_DEMO_EXTRA])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _IN_DEMO_EXTRA:
            command: click.Command = getattr(importlib.import_module(_IN_DEMO_EXTRA[cmd_name]), cmd_name)
            return command
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="prefixroute", prog_name="prefixroute")
def main() -> None:
    """Sends each request through Envoy to the vLLM server that holds its prefix."""
    # NumPy would start a thread for each core, for linear algebra that we never do.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # gRPC's own log would repeat our errors in another format.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def _together(*options: Callable[[Any], Any]) -> Callable[[_F], _F]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def _address_option(*names: str, parse: Callable[[str], str], **settings: Any) -> Callable[[_F], _F]:
    def callback(ctx: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return tuple(map(parse, value)) if isinstance(value, tuple) else value and parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(*names, metavar="HOST:PORT", callback=callback, **settings)


def _ip_listen(text: str) -> str:
    host, port = addresses.split(addresses.parse_listen(text))
    if host != "localhost" and not addresses.is_ip(host):
        raise ValueError(f"Envoy listens on an IP address, not on {host!r}; try 0.0.0.0:{port}")
    return addresses.join(host.replace("localhost", "127.0.0.1"), port)


_pool_options = _together(
    click.option("--config", "path", type=click.Path(path_type=Path), help="YAML file. Flags win over it."),
    click.option("--model", help="The model's name, as clients send it.  [default: the engines' own]"),
    click.option("--tokenizer", help="Hub id or folder, where it is not the model's name."),
    click.option("--chat-template", help="As vLLM's --chat-template."),
    click.option(
        "--endpoint",
        "endpoints",
        multiple=True,
        metavar="HOST:PORT[,EVENTS[,REPLAY]]",
        help="An engine, with its ZMQ addresses if it cannot tell them. Repeat for each.",
    ),
    click.option(
        "--grpc", metavar="HOST:PORT", help="Where Envoy calls the router.  [default: 127.0.0.1:9002]"
    ),
)
_serve_options = _together(
    _pool_options,
    click.option(
        "--metrics", metavar="HOST:PORT", help="/metrics, /healthz, /readyz.  [default: 127.0.0.1:9090]"
    ),
    click.option(
        "--admin", metavar="HOST:PORT", help="/explain, /status, /misses.  [default: 127.0.0.1:9091]"
    ),
    click.option("--log-format", type=click.Choice(["text", "json"])),
    click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"])),
)
_envoy_options = _together(
    _address_option(
        "--listen",
        parse=_ip_listen,
        default="127.0.0.1:8080",
        show_default=True,
        help="Where clients connect.",
    ),
    click.option("--add", type=_FILE, help="YAML with http_filters, clusters, transport_socket or tracing."),
    click.option("--access-log", is_flag=True, help="Log each request and its decision as JSON."),
)
_admin_option = _address_option(
    "--admin",
    parse=addresses.parse_address,
    help="The running router's admin port.  [default: the config's, or 127.0.0.1:9091]",
)
_admin_options = _together(
    _admin_option,
    click.option("--config", "path", type=_FILE, help="Take the admin address and token from it."),
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _load(path: Path | None, **given: Any) -> tuple["Config", "ConfigSource"]:
    from extproc.config.file import ConfigSource

    flags = {name: value for name, value in given.items() if value}
    model = {key: flags.pop(key) for key in ("tokenizer", "chat_template") if key in flags}
    if "model" in flags:
        flags["models"] = [{"name": flags.pop("model"), **model}]
    elif model:
        raise click.UsageError("--tokenizer and --chat-template need --model")
    if "endpoints" in flags:
        if any(each.count(",") > 2 for each in flags["endpoints"]):
            raise click.UsageError("--endpoint takes one server; repeat the flag for each")
        flags["endpoints"] = [
            dict(zip(("address", "events", "replay"), each.split(","), strict=False))
            for each in flags["endpoints"]
        ]
        for each in flags["endpoints"]:
            if "://" not in each.get("events", "://"):
                raise click.UsageError(
                    "--endpoint takes one server, then tcp:// addresses; repeat the flag for each"
                )
    if path is None and "endpoints" not in flags:
        raise click.UsageError("give --endpoint HOST:PORT for each engine, or --config FILE")
    source = ConfigSource.open(path, flags)
    return source.load(source.data), source


def _warnings(config: "Config") -> list[str]:
    from extproc.config.event_ports import check_event_ports

    warnings, roles = check_event_ports(config), {endpoint.role for endpoint in config.endpoints}
    if config.discovery and config.discovery.prefill_dns:
        roles.add("prefill")
    if "prefill" in roles and not config.disaggregation:
        warnings.append("the prefill engines will stay idle; set `disaggregation` to sidecar or direct")
    if config.disaggregation and not config.discovery and roles == {"decode"}:
        warnings.append(
            "no request will be split, since no endpoint may prefill; add one with `role: prefill`"
        )
    return warnings


def _print(answer: Any, as_json: bool, lines: Callable[[Any], list[str]]) -> None:
    click.echo(json.dumps(answer, indent=2) if as_json else "\n".join(lines(answer)))


@main.command()
@_serve_options
@_envoy_options
def up(listen: str, add: Path | None, access_log: bool, **options: Any) -> None:
    """Run the router and Envoy together. Ctrl-C drains, and SIGHUP restarts the router."""
    config, source = _load(**options)
    import asyncio

    from extproc import logs
    from extproc.cli.up.supervisor import Supervisor
    from extproc.proxy.bootstrap import EnvoyOptions

    logs.set_up(config.log_format, config.log_level)
    names = {"path": "config", "model": "model", "tokenizer": "tokenizer", "chat_template": "chat-template"}
    pool = [f"--{flag}={options[name]}" for name, flag in names.items() if options[name]]
    pool += [f"--endpoint={each}" for each in options["endpoints"]]
    envoy = EnvoyOptions(listen, access_log=access_log, additions=add)
    with ExitStack() as held:
        asyncio.run(Supervisor(config, source, envoy, pool, held).run())


@main.command()
@_serve_options
def serve(**options: Any) -> None:
    """Run the router, for an Envoy or a gateway that runs elsewhere."""
    config, source = _load(**options)
    from extproc import logs, service

    logs.set_up(config.log_format, config.log_level)
    for warning in _warnings(config):
        logs.log.warning(warning)
    service.serve(config, source)


@main.command("check-config")
@_pool_options
def check_config(**options: Any) -> None:
    """Check the config and its event ports, and load its tokenizers, templates and certificates."""
    config, _ = _load(**options)
    from extproc.config.file import api_keys
    from extproc.config.tls import check_dates, read_tls
    from extproc.engines.calls import client_context
    from extproc.fleet.fleet import load_models
    from extproc.observers.trace_file import check_writable
    from extproc.proxy.server.transports import check_transport

    check_transport(config)
    for warning in _warnings(config):
        click.echo(f"Warning: {warning}", err=True)
    api_keys(config)
    load_models(config)
    if config.tls:
        check_dates(config.tls, read_tls(config.tls))
    if config.record:
        check_writable(Path(config.record))
    if config.endpoint_tls:
        client_context(config.endpoint_tls)
    click.echo(f"ok: grpc {config.grpc}, metrics {config.metrics}, admin {config.admin}")
    for model in config.models:
        click.echo(f"model {model.name}")
    for endpoint in config.endpoints:
        written = endpoint.model_dump(exclude={"address"}, exclude_defaults=True)
        details = (f" {key}={value}" for key, value in written.items())
        click.echo(f"endpoint {endpoint.address}{''.join(details)}")


@main.command("envoy-config")
@_pool_options
@_envoy_options
@_address_option(
    "--router",
    "routers",
    parse=addresses.parse_address,
    multiple=True,
    help="Where Envoy finds the router, if not at `grpc`. Repeat for replicas.",
)
@click.option("--standby", is_flag=True, help="The first healthy --router decides, and the rest stand by.")
@_address_option("--envoy-admin", parse=_ip_listen, help="Open Envoy's admin port.")
@_address_option("--envoy-stats", parse=_ip_listen, help="Serve only /stats/prometheus of that port here.")
@click.option(
    "--paths",
    multiple=True,
    metavar="inference|all|PATH",
    help="What Envoy lets through to the engines, as the key `paths`. Repeat for several.",
)
@click.option("--router-ca", metavar="FILE", help="The CA of the router's certificate, for `tls`.")
@click.option("--client-cert", metavar="FILE", help="Envoy's certificate, for `tls.client_ca`.")
@click.option("--client-key", metavar="FILE", help="The private key of --client-cert.")
def envoy_config(envoy_admin: str | None, envoy_stats: str | None, add: Path | None, **options: Any) -> None:
    """Print a complete Envoy bootstrap for the config."""
    from extproc.proxy.bootstrap import EnvoyOptions, render

    own = {name: options.pop(name) for name in EnvoyOptions.__match_args__ if name in options}
    envoy = EnvoyOptions(admin=envoy_admin, stats=envoy_stats, additions=add, **own)
    config, _ = _load(**options)
    if envoy.standby and len(set(envoy.routers)) < 2:
        raise click.UsageError("--standby needs two routers or more; repeat --router, with the decider first")
    if envoy.stats and not envoy.admin:
        raise click.UsageError("--envoy-stats reads the admin port; add --envoy-admin 127.0.0.1:9901")
    if config.tls and not envoy.router_ca:
        raise click.UsageError("the config has tls, so Envoy needs --router-ca")
    client = envoy.client_cert, envoy.client_key
    if (any(client) or (config.tls and config.tls.client_ca)) and not all(client):
        raise click.UsageError("for mutual TLS, Envoy needs both --client-cert and --client-key")
    click.echo(render(config, envoy), nl=False)


@main.command()
@_pool_options
@_admin_option
@_json_option
def doctor(admin: str | None, as_json: bool, **options: Any) -> None:
    """Check that each endpoint can be routed to exactly. Sends each a few short prompts.

    With `events_listen`, it asks the running router, if there is one, which events came.
    """
    config, _ = _load(**options)
    from extproc.cli.doctor import examine
    from extproc.cli.findings import doctor_json, doctor_lines

    findings = examine(config, admin)
    _print(doctor_json(findings), as_json, lambda _: doctor_lines(findings))
    sys.exit(any(finding.fix for finding in findings))


@main.command()
@click.argument("request", type=_FILE)
@click.argument("second_request", type=_FILE, required=False)
@click.option("--path", "api_path", help="Such as /v1/messages. By default it follows from the body.")
@_admin_options
def explain(
    request: Path, second_request: Path | None, api_path: str | None, path: Path | None, admin: str | None
) -> None:
    """Show where a request would go and why; or, given two, where their prompts first differ."""
    from extproc.cli.admin_client import AdminClient
    from extproc.cli.explain_report import comparison_lines, explanation_lines

    client = AdminClient.find(path, admin)
    if second_request:
        _print(client.compare(request, second_request, api_path), False, comparison_lines)
    else:
        _print(client.explain(request, api_path), False, explanation_lines)


@main.command()
@_admin_options
@click.option("--watch", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@_json_option
def status(path: Path | None, admin: str | None, watch: bool, as_json: bool) -> None:
    """Show the running router's fleet."""
    from extproc.cli.admin_client import AdminClient
    from extproc.cli.status_report import status_lines
    from extproc.cli.status_watch import watch_status

    client = AdminClient.find(path, admin)
    if watch:
        watch_status(client, as_json)
    else:
        _print(client.status(), as_json, status_lines)


@main.command()
@_admin_options
@_json_option
def misses(path: Path | None, admin: str | None, as_json: bool) -> None:
    """Show why prompt tokens were not cached, and the prefixes that waste the most prefill."""
    from extproc.cli.admin_client import AdminClient
    from extproc.cli.misses_report import misses_lines

    _print(AdminClient.find(path, admin).misses(), as_json, misses_lines)
