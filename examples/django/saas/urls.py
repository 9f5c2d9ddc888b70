from django.urls import path

from saas import views

urlpatterns = [
    path("health", views.health),
    path("signup", views.signup),
    path("login", views.login),
    path("v1/me", views.me),
    path("v1/users", views.invite),
    path("v1/reports", views.Reports.as_view()),
    path("v1/uploads", views.upload),
]
