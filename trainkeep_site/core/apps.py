from django.apps import AppConfig


class CoreConfig(AppConfig):
    name = "trainkeep_site.core"
    label = "core"
