"""The single sign-on provider, as the environment describes it."""

from dataclasses import dataclass, field

from trainkeep_site.core.config import ConfigError, Environment


@dataclass(frozen=True)
class Oidc:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: str
    groups_claim: str
    groups: tuple[tuple[str, str], ...]  # Pairs of a group and the role that it gives.
    default_role: str


def oidc_settings(env: Environment) -> Oidc | None:
    if not env.oidc_issuer:
        return None
    groups_by_role = {
        "viewer": env.oidc_viewer_groups,
        "trainer": env.oidc_trainer_groups,
        "oncall": env.oidc_oncall_groups,
        "admin": env.oidc_admin_groups,
    }
    groups = tuple((group, role) for role, names in groups_by_role.items() for group in names)
    if not env.oidc_client_id:
        raise ConfigError("TRAINKEEP_OIDC_ISSUER needs TRAINKEEP_OIDC_CLIENT_ID")
    if not groups and env.oidc_default_role == "none":
        raise ConfigError(
            "single sign-on would admit no one: set the groups of a role, such as "
            "TRAINKEEP_OIDC_ONCALL_GROUPS, or TRAINKEEP_OIDC_DEFAULT_ROLE"
        )
    return Oidc(
        issuer=env.oidc_issuer,
        client_id=env.oidc_client_id,
        client_secret=env.oidc_client_secret,
        scopes=env.oidc_scopes,
        groups_claim=env.oidc_groups_claim,
        groups=groups,
        default_role=env.oidc_default_role,
    )
