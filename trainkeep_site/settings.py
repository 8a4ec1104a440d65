"""Django's settings. Installations differ by their environment alone: see docs/operations.md."""

from urllib.parse import urlsplit

from trainkeep._version import __version__
from trainkeep_site import data_dir
from trainkeep_site.accounts.oidc_settings import oidc_settings
from trainkeep_site.core.config import environment
from trainkeep_site.core.database import connection_settings

_env = environment()

DATA_DIR = data_dir.prepare(data_dir.locate())
SECRET_KEY = _env.secret_key or data_dir.secret_key(DATA_DIR)
DATABASES = {
    "default": connection_settings(
        _env.database_url, sqlite_file=DATA_DIR / data_dir.DATABASE, sqlite_sync=_env.sqlite_sync
    )
}
REDIS_URL = _env.redis_url
STORAGE_ROOTS = data_dir.storage_roots(DATA_DIR, _env.storage_roots)
PUBLIC_URL = _env.public_url

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "trainkeep_site",
    "trainkeep_site.core",
    "trainkeep_site.accounts",
    "kb",
    "registry",
    "workers",  # It has no models now, but its migrations made tables that `registry` owns.
    "frontend",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "trainkeep_site.http.headers.middleware",
    "trainkeep_site.http.server_time.middleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "trainkeep_site.http.url_checks.HostAndSlashChecks",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "frontend.unsent.LoginRequired",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "trainkeep_site.accounts.audit.middleware",
]
ROOT_URLCONF = "trainkeep_site.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["frontend.templatetags.ui"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"

# Served from where they are installed, so there is no collectstatic step.
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True

DATA_UPLOAD_MAX_MEMORY_SIZE = 32 * 2**20
MAX_UPLOAD_SIZE = 256 * 2**20
REQUESTS_PER_MINUTE = _env.requests_per_minute

AUTH_USER_MODEL = "accounts.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "NumericPassword", "UserAttributeSimilarity")
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "sign-in"
LOGIN_REDIRECT_URL = "/"
# Cookies ignore ports: Django's default names would clash with other sites on the same host.
SESSION_COOKIE_NAME = "trainkeep_session"
CSRF_COOKIE_NAME = "trainkeep_csrf"
CSRF_FAILURE_VIEW = "frontend.unsent.csrf_failure"
OIDC = oidc_settings(_env)

# Trainers reach the service by many names, and no link that leaves it is built from Host.
ALLOWED_HOSTS = _env.allowed_hosts or ["*"]
_public = urlsplit(PUBLIC_URL)
CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"]
# The service speaks plain HTTP, so an https address means that a proxy stands before it.
BEHIND_PROXY = _public.scheme == "https"
if BEHIND_PROXY:
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_SSL_HOST = _public.netloc
    SECURE_REDIRECT_EXEMPT = ["^(healthz|readyz|metrics)$"]
    SECURE_HSTS_SECONDS = 365 * 86400
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "trainkeep_site.accounts.authentication.BearerToken",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["trainkeep_site.accounts.authentication.HasRole"],
    "DEFAULT_PARSER_CLASSES": ["trainkeep_site.http.parsers.StrictJSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "trainkeep_site.openapi.RouteSchema",
    "DEFAULT_THROTTLE_CLASSES": ["trainkeep_site.accounts.throttling.PerCaller"],
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "trainkeep_site.http.errors.handle",
    "URL_FORMAT_OVERRIDE": None,
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "trainkeep",
    "DESCRIPTION": "A fault knowledge base and checkpoint registry for GPU training.",
    "VERSION": __version__,
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "AUTHENTICATION_WHITELIST": ["trainkeep_site.accounts.authentication.BearerToken"],
    # Without the hook that names enums: many fields are called `status` or `kind`.
    "POSTPROCESSING_HOOKS": ["trainkeep_site.openapi.add_error_schema"],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"},
        "json": {"class": "trainkeep_site.logs.JsonFormatter"},
    },
    "handlers": {
        "stderr": {
            "class": "logging.StreamHandler",
            "formatter": _env.log_format,
        },
        "nowhere": {"class": "logging.NullHandler"},
    },
    "root": {
        "handlers": ["stderr"],
        "level": _env.log_level.upper(),
    },
    "loggers": {
        "django": {"handlers": [], "level": "NOTSET"},
        # The caller sees a 4xx itself, and one client with a stale token would fill the log.
        "django.request": {"level": "ERROR"},
        # Webhooks' addresses are secrets. urllib3 logs them below this level, and Apprise at any.
        "urllib3": {"level": "WARNING"},
        "apprise": {"level": "WARNING", "handlers": ["nowhere"], "propagate": False},
        # Celery would write two lines for each task, and the worker writes its own.
        **dict.fromkeys(
            ("celery.worker.strategy", "celery.app.trace", "botocore"), {"level": "WARNING"}
        ),
    },
}
