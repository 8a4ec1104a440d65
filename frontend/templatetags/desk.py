"""What an incident's page needs to offer removal."""

from django import template

from kb.retractions import may_remove

register = template.Library()
register.filter(may_remove)
