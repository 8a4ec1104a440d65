from django.apps import AppConfig

from kb.discovery import load_modules


class RegistryConfig(AppConfig):
    name = "registry"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        load_modules("registry.receivers")
        from registry import notifications  # noqa: F401
        from registry.attempts import failures  # noqa: F401
