"""Tokens, users and the audit log."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from trainkeep_site.accounts import tokens, users
from trainkeep_site.accounts.models import AuditEntry, Role, Token, User
from trainkeep_site.core.api.base import AdminView, ApiView
from trainkeep_site.core.api.fields import Body, Id, Name, Time, Until


class Caller(serializers.Serializer):
    name = serializers.CharField(source="get_username")
    role = serializers.ChoiceField(Role.values)
    runs = serializers.ListField(
        source="allowed_runs", child=serializers.CharField(), allow_null=True
    )


class NewToken(Body):
    id = Id(required=False)
    name = serializers.CharField(max_length=150)
    role = serializers.ChoiceField(Role.values)
    expires_at = Time(required=False, allow_null=True)
    runs = serializers.ListField(child=Name(), required=False, allow_null=True, max_length=1000)


class TokenRecord(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    role = serializers.ChoiceField(Role.values)
    prefix = serializers.CharField()
    state = serializers.CharField(help_text="active, expired or revoked.")
    runs = serializers.ListField(child=serializers.CharField(), allow_null=True)
    created_at = serializers.DateTimeField()
    created_by = serializers.CharField()
    user = serializers.CharField(allow_null=True, help_text="The person who has seen its secret.")
    needs_rotation = serializers.BooleanField(help_text="That person may no longer hold it.")
    expires_at = serializers.DateTimeField(allow_null=True)
    last_used_at = serializers.DateTimeField(allow_null=True)


class TokenWithSecret(TokenRecord):
    secret = serializers.CharField(help_text="Given only in this answer.")


class UserRecord(serializers.Serializer):
    username = serializers.CharField()
    role = serializers.ChoiceField(Role.values)
    is_active = serializers.BooleanField()
    last_login = serializers.DateTimeField(allow_null=True)


class UserChange(Body):
    role = serializers.ChoiceField(Role.values, required=False)
    is_active = serializers.BooleanField(required=False)


class AuditRecord(serializers.Serializer):
    id = serializers.IntegerField()
    at = serializers.DateTimeField()
    actor = serializers.CharField()
    action = serializers.CharField()
    target = serializers.CharField()
    details = serializers.DictField()


class AuditFilter(Body):
    actor = serializers.CharField(required=False)
    action = serializers.CharField(required=False)
    since = Time(required=False, source="at__gte")
    until = Until(required=False, source="at__lt")


class Me(ApiView):
    run_scoped = True

    @extend_schema(responses=Caller)
    def get(self, request: Request) -> Response:
        """Who the server takes the caller for."""
        return Response(Caller(request.user).data)


class Tokens(AdminView):
    ordering = ("-created_at",)

    @extend_schema(responses=TokenRecord(many=True))
    def get(self, request: Request) -> Response:
        """Every token, newest first."""
        return self.page(Token.objects.select_related("user"), TokenRecord)

    @extend_schema(request=NewToken, responses={201: TokenWithSecret, 200: TokenRecord})
    def post(self, request: Request) -> Response:
        """Make a token. Sent again with the same `id`, it gives the record without the secret."""
        wanted = self.body(NewToken)
        if token := tokens.made_before(**wanted):
            return Response(TokenRecord(token).data)
        user = tokens.person_behind(request.user)
        token, secret = tokens.create_token(actor=self.actor, user=user, **wanted)
        answer = {**TokenRecord(token).data, "secret": secret}
        return Response(answer, status=201, headers={"Cache-Control": "no-store"})


class OneToken(AdminView):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: uuid.UUID) -> Response:
        """Revoke a token."""
        tokens.revoke_token(get_object_or_404(Token, id=id), actor=self.actor)
        return Response(status=204)


class Users(AdminView):
    ordering = ("username",)

    @extend_schema(responses=UserRecord(many=True))
    def get(self, request: Request) -> Response:
        """Everyone who can sign in, by name."""
        return self.page(User.objects.all(), UserRecord)


class OneUser(AdminView):
    @extend_schema(request=UserChange, responses=UserRecord)
    def patch(self, request: Request, username: str) -> Response:
        """Change a user's role, or disable the user."""
        user = get_object_or_404(User, username=username)
        users.update_user(user, actor=self.actor, **self.body(UserChange))
        return Response(UserRecord(user).data)


class AuditLog(AdminView):
    @extend_schema(parameters=[AuditFilter], responses=AuditRecord(many=True))
    def get(self, request: Request) -> Response:
        """Who changed what, and who was refused; newest first."""
        return self.page(AuditEntry.objects.filter(**self.query(AuditFilter)), AuditRecord)
