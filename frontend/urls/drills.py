"""The pages of drills and bisections."""

from django.urls import path

from frontend.views import drills

urlpatterns = [
    path("drills/", drills.drill_list, name="drills"),
    path("drills/schedule/", drills.schedule_list, name="drill-schedules"),
    path("drills/nodes/", drills.node_list, name="drill-nodes"),
    path("drills/recipes/", drills.recipe_list, name="drill-recipes"),
    path("drills/<uuid:pk>/", drills.drill_page, name="drill"),
    path("drills/<uuid:pk>/cancel/", drills.cancel, name="drill-cancel"),
    path("drills/bisections/<uuid:pk>/", drills.bisection_page, name="bisection"),
    path("drills/bisections/<uuid:pk>/cancel/", drills.cancel_bisection, name="bisection-cancel"),
    path("checkpoints/<uuid:pk>/drill/", drills.new_drill, name="drill-new"),
    path("checkpoints/<uuid:pk>/clear-drill/", drills.clear_failure, name="drill-clear"),
    path("runs/<name>/drill-schedule/", drills.edit_schedule, name="drill-schedule"),
    path("runs/<name>/bisect/", drills.new_bisection, name="bisection-new"),
]
