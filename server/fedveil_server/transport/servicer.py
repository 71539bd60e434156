"""Flower's FleetServicer, with every call tied to the caller's certificate, and polls that wait."""

import logging
import re
import secrets
import threading
from typing import NoReturn

import grpc
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SUPERLINK_NODE_ID
from flwr.proto import fleet_pb2 as fleet
from flwr.proto import message_pb2 as messages
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest, SendNodeHeartbeatResponse
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer

from fedveil.wire import POLL_SECONDS, RECORD_NAME
from fedveil_server.membership import Membership
from fedveil_server.transport.callers import refuse, site_of
from fedveil_server.transport.link import Link
from fedveil_server.transport.question import Question

log = logging.getLogger(__name__)

_PART_ID = re.compile(r"([0-9a-f]{64})/([0-9]{1,4})")


class SiteServicer(FleetServicer):
    """Ignores the node id and key that a request names: a site is whoever its certificate says."""

    def __init__(self, link: Link, membership: Membership) -> None:
        super().__init__(link.states, link.objects, enable_supernode_auth=True)
        self._link = link
        self._membership = membership

    def ActivateNode(
        self, request: fleet.ActivateNodeRequest, context: grpc.ServicerContext
    ) -> fleet.ActivateNodeResponse:
        name, key = site_of(context, self._membership)
        with self._link.changed:
            node = self._link.node_for(key)
            # Flower would lock a restarted site out until its old heartbeat had lapsed.
            self._link.disconnect(node)
            self._end_poll(node)
            self._link.connected.add(node)
            own_request = fleet.ActivateNodeRequest(public_key=key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
            log.info("%s connected", name)
            return super().ActivateNode(own_request, context)

    def SendNodeHeartbeat(
        self, request: SendNodeHeartbeatRequest, context: grpc.ServicerContext
    ) -> SendNodeHeartbeatResponse:
        """An answer without success tells the site that nobody waits for the request that it is working on."""
        node = request.node.node_id = self._node(context)
        request.heartbeat_interval = HEARTBEAT_MIN_INTERVAL
        with self._link.changed:
            if node not in self._link.connected:
                return SendNodeHeartbeatResponse(success=False)
            super().SendNodeHeartbeat(request, context)
            return SendNodeHeartbeatResponse(success=node not in self._link.late)

    def PullMessages(
        self, request: fleet.PullMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PullMessagesResponse:
        link = self._link
        node = request.node.node_id = self._node(context)
        woken = threading.Event()
        with link.changed:
            if node not in link.connected:
                refuse(context, grpc.StatusCode.ABORTED, "The server had given this site up. Connect again.")
            self._end_poll(node)
            link.state.acknowledge_node_heartbeat(node, HEARTBEAT_MIN_INTERVAL)
            if (response := self._pull(request, context)).messages_list:
                return response
            link.polls[node] = woken
        if context.add_callback(woken.set):
            woken.wait(POLL_SECONDS)
        with link.changed:
            if link.polls.get(node) is not woken:
                return fleet.PullMessagesResponse()
            del link.polls[node]
            if not context.is_active():
                link.disconnect(node)
            return self._pull(request, context)

    def PushMessages(
        self, request: fleet.PushMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PushMessagesResponse:
        link, node = self._link, self._node(context)
        if len(request.messages_list) != 1 or not _holds_one_record(request.messages_list[0]):
            refuse(context, grpc.StatusCode.INVALID_ARGUMENT, "Push one message with one Fedveil record.")
        pushed = request.messages_list[0]
        with link.changed:
            link.late.discard(node)
            link.bytes_received += len(pushed.content.items[0].config_record.items[0].value.bytes)
            question = link.awaited.get(node)
            if question is None or question.metadata.message_id != pushed.metadata.reply_to_message_id:
                return fleet.PushMessagesResponse()
            # The envelope is written here, so a site can neither name another source nor suffer from its clock.
            asked = question.metadata
            metadata = messages.Metadata(
                run_id=asked.run_id,
                message_id=secrets.token_hex(32),
                src_node_id=node,
                dst_node_id=SUPERLINK_NODE_ID,
                reply_to_message_id=asked.message_id,
                created_at=asked.created_at,
                ttl=asked.ttl,
                message_type=asked.message_type,
            )
            checked = fleet.PushMessagesRequest(
                messages_list=[messages.Message(metadata=metadata, content=pushed.content)],
                message_object_trees=[messages.ObjectTree(object_id=metadata.message_id)],
            )
            del link.awaited[node]
            link.changed.notify_all()
            response = super().PushMessages(checked, context)
            link.answered.append(question)
            return response

    def PullObject(
        self, request: messages.PullObjectRequest, context: grpc.ServicerContext
    ) -> messages.PullObjectResponse:
        """A part of the caller's own request."""
        with self._link.changed:
            question, number = self._part(request.object_id, context)
            return messages.PullObjectResponse(
                object_found=True, object_available=True, object_content=question.part_of_request(number)
            )

    def PushObject(
        self, request: messages.PushObjectRequest, context: grpc.ServicerContext
    ) -> messages.PushObjectResponse:
        """A part of the caller's own reply."""
        with self._link.changed:
            question, number = self._part(request.object_id, context)
            try:
                question.add_part_of_reply(number, part := request.object_content)
            except ValueError as error:
                refuse(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
            self._link.bytes_received += len(part)
            return messages.PushObjectResponse(stored=True)

    def _switched_off(self, request: object, context: grpc.ServicerContext) -> NoReturn:
        refuse(context, grpc.StatusCode.UNIMPLEMENTED, "Fedveil does not offer this call.")

    # No self-registration, and no code from the server.
    RegisterNode = UnregisterNode = DeactivateNode = GetRun = GetFab = ConfirmMessageReceived = _switched_off

    def _pull(self, request: fleet.PullMessagesRequest, context: grpc.ServicerContext) -> fleet.PullMessagesResponse:
        question = self._link.awaited.get(request.node.node_id)
        # Flower would go through every site's message to find that there is none.
        if question is None or question.is_delivered:
            return fleet.PullMessagesResponse()
        question.is_delivered = True
        return super().PullMessages(request, context)

    def _part(self, part_id: str, context: grpc.ServicerContext) -> tuple[Question, int]:
        question, found = self._link.awaited.get(self._node(context)), _PART_ID.fullmatch(part_id)
        if question is None or found is None or found[1] != question.metadata.message_id:
            refuse(context, grpc.StatusCode.NOT_FOUND, "The server is not waiting for that message.")
        return question, int(found[2])

    def _end_poll(self, node: int) -> None:
        if poll := self._link.polls.pop(node, None):
            poll.set()

    def _node(self, context: grpc.ServicerContext) -> int:
        return self._link.node_for(site_of(context, self._membership)[1])


def _holds_one_record(message: messages.Message) -> bool:
    items = message.content.items
    return len(items) == 1 and items[0].key == RECORD_NAME and len(items[0].config_record.items) == 1
