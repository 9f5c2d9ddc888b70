from django.contrib.auth import authenticate
from django.db import IntegrityError, transaction
from django.http import JsonResponse
from rest_framework import serializers
from rest_framework.authtoken.models import Token
from rest_framework.decorators import api_view, permission_classes
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.generics import ListCreateAPIView
from rest_framework.permissions import AllowAny
from rest_framework.response import Response

import comporta
from comporta.django import limit
from saas.models import Organisation, Report, User


class Credentials(serializers.Serializer):
    email = serializers.EmailField(max_length=150)
    password = serializers.CharField()


class Invitation(Credentials):
    password = serializers.CharField(min_length=10)


class Signup(Invitation):
    organisation = serializers.SlugField(max_length=50)


class ReportSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Report, ("id", "title")


def valid(serializer):
    serializer.is_valid(raise_exception=True)
    return serializer.validated_data


def add_user(given, organisation=None):
    email = given["email"].lower()
    try:
        with transaction.atomic():
            organisation = organisation or Organisation.objects.create(slug=given["organisation"])
            return User.objects.create_user(email, email, given["password"], organisation=organisation)
    except IntegrityError:
        raise serializers.ValidationError("That name or email address is taken.") from None


def token_of(user):
    return {"token": Token.objects.get_or_create(user=user)[0].key}


async def health(request):
    return JsonResponse({"status": "ok"})


@api_view(["POST"])
@permission_classes([AllowAny])
@limit("30/hour")  # for each address, since the route is public
def signup(request):
    return Response(token_of(add_user(valid(Signup(data=request.data)))), 201)


@api_view(["POST"])
@permission_classes([AllowAny])
@limit("5/hour", per="body.email", counts=[401], lock_for="15m")
def login(request):
    given = valid(Credentials(data=request.data))
    user = authenticate(request, username=given["email"].lower(), password=given["password"])
    if user is None:
        raise AuthenticationFailed
    return Response(token_of(user))


@api_view(["GET"])
def me(request):
    caller = comporta.caller_of(request)
    return Response({"account": caller.account, "plan": caller.plan})


@api_view(["POST"])
@limit("10/day", per="user", name="invitations")
def invite(request):
    user = add_user(valid(Invitation(data=request.data)), request.user.organisation)
    return Response({"email": user.email}, 201)


class Reports(ListCreateAPIView):
    serializer_class = ReportSerializer

    def get_queryset(self):
        return Report.objects.filter(organisation=self.request.user.organisation).order_by("-id")[:100]

    def perform_create(self, serializer):
        serializer.save(organisation=self.request.user.organisation)


@api_view(["POST"])
def upload(request):
    size = len(request.body)
    comporta.charge(request, "kilobytes", size / 1000)
    return Response({"size": size})
