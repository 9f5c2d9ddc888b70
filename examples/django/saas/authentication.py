from rest_framework.authentication import TokenAuthentication

from comporta import Caller


class BearerAuthentication(TokenAuthentication):
    keyword = "Bearer"


def identify(request):
    """An organisation is an account, and its people are that account's users."""
    found = BearerAuthentication().authenticate(request)  # a wrong token raises, which gives 401
    if found is None:
        return None
    user, _ = found
    return Caller(user.organisation.slug, plan=user.organisation.plan, user=str(user.pk))
