import pytest

from tests.ingest.kafka.helpers import Topic


@pytest.fixture
def topic(kafka, make_settings):
    return Topic(kafka, make_settings("sqlite+memory"))
