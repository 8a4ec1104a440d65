from django.apps import AppConfig


class CoreConfig(AppConfig):
    name = "trainkeep_site.core"
    label = "core"

    def ready(self) -> None:
        from trainkeep.storage.stores import take_stores_from
        from trainkeep_site.core.config import config

        take_stores_from(lambda: config().stores)
