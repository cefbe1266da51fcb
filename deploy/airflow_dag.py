"""Regenerate a dataset every night with the Flex Template that schedule.sh builds.

Needs Airflow 3 with the Google provider, and the Airflow variables named below.
"""

import json
from datetime import UTC, datetime

from airflow.providers.google.cloud.operators.dataflow import DataflowStartFlexTemplateOperator
from airflow.sdk import DAG

SETTINGS = {"source.last.folders": 30, "output.incremental": "folder"}
"""A rolling window: the last thirty folders are kept, and only the new ones are converted."""

with DAG(
    dag_id="recordmill",
    schedule="0 3 * * *",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    params={"force": False},
) as dag:
    DataflowStartFlexTemplateOperator(
        task_id="build",
        project_id="{{ var.value.recordmill_project }}",
        location="{{ var.value.recordmill_region }}",
        wait_until_finished=True,
        deferrable=False,
        body={
            "launchParameter": {
                "jobName": "recordmill",
                "containerSpecGcsPath": "{{ var.value.recordmill_work }}/recordmill.json",
                "parameters": {
                    "spec": "{{ var.value.recordmill_spec }}",
                    "output": "{{ var.value.recordmill_output }}",
                    "settings": json.dumps(SETTINGS),
                    "force": "{{ params.force | lower }}",
                    "sdk_container_image": "{{ var.value.recordmill_image }}",
                },
                "environment": {
                    "serviceAccountEmail": "{{ var.value.recordmill_service_account }}",
                    "tempLocation": "{{ var.value.recordmill_work }}/temp",
                    "stagingLocation": "{{ var.value.recordmill_work }}/staging",
                },
            }
        },
    )
