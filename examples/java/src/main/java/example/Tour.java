package example;

import static io.grpc.stub.MetadataUtils.newAttachHeadersInterceptor;

import com.google.protobuf.ByteString;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.rpc.ErrorInfo;
import echo.v1.EchoRequest;
import echo.v1.EchoServiceGrpc;
import io.grpc.Channel;
import io.grpc.ClientInterceptors;
import io.grpc.Context;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.StatusRuntimeException;
import io.grpc.protobuf.StatusProto;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import tidegate.handshake.v1.*;
import tidegate.journal.v1.*;
import tidegate.tasks.v1.*;

/** A tour of Tidegate's API. Run {@code buf generate} first, and set TIDEGATE_TOKEN. */
public final class Tour {
  public static void main(String[] args) throws Exception {
    var endpoint = System.getenv().getOrDefault("TIDEGATE_ENDPOINT", "127.0.0.1:7400");
    var open = ManagedChannelBuilder.forTarget(endpoint).usePlaintext().build();
    var authorized = withMetadata(open, Map.of("authorization", "Bearer " + System.getenv("TIDEGATE_TOKEN")));
    try {
      handshake(open);
      appendAndFollow(authorized);
      runJob(authorized);
      durableCall(open);
      readError(authorized);
    } finally {
      open.shutdownNow().awaitTermination(5, TimeUnit.SECONDS);
    }
  }

  static void handshake(Channel channel) {
    var request = HandshakeRequest.newBuilder().setService(JournalServiceGrpc.SERVICE_NAME);
    var agreed = HandshakeServiceGrpc.newBlockingStub(channel).handshake(request.setMinVersion(1).setMaxVersion(1).build());
    System.out.println("handshake: version " + agreed.getVersion());
  }

  static void appendAndFollow(Channel channel) throws Exception {
    var journals = JournalServiceGrpc.newBlockingStub(channel);
    var name = "example-" + newId();
    journals.createJournal(CreateJournalRequest.newBuilder().setJournal(name).build());

    // Closing the context ends the follow.
    try (var following = Context.current().withCancellation()) {
      var read = ReadRequest.newBuilder().setJournal(name).setFollow(true).build();
      var follower = following.call(() -> journals.read(read));
      for (var data : List.of("first", "second")) {
        // With a request id, sending an append again never stores it twice.
        var append = AppendRequest.newBuilder().setJournal(name).setRequestId(newId());
        journals.append(append.addRecords(ByteString.copyFromUtf8(data)).build());
        for (var record : follower.next().getRecordsList()) {
          System.out.printf("record %d: %s%n", record.getSequence(), record.getData().toStringUtf8());
        }
      }
    }
  }

  static void runJob(Channel channel) {
    var tasks = TaskServiceGrpc.newBlockingStub(channel);
    var task = TaskSpec.newBuilder().setCommand(Command.newBuilder().addArgv("echo").addArgv("hello"));
    var jobId = tasks.submitJob(SubmitJobRequest.newBuilder().setRequestId(newId()).addTasks(task).build()).getJobId();

    var job = tasks.waitJob(WaitJobRequest.newBuilder().setJobId(jobId).build()).getJob();
    System.out.println("job: " + job.getState());
    System.out.print("output: ");
    tasks
        .readOutput(ReadOutputRequest.newBuilder().setJobId(jobId).build())
        .forEachRemaining(part -> part.getChunksList().forEach(chunk -> System.out.writeBytes(chunk.getData().toByteArray())));
  }

  static void durableCall(Channel channel) {
    // An ordinary stub of your own service. Only the metadata is new.
    var durable = withMetadata(channel, Map.of("tidegate-durable", "wait", "idempotency-key", newId()));
    var reply = EchoServiceGrpc.newBlockingStub(durable).echo(EchoRequest.newBuilder().setText("kept").build());
    System.out.println("durable call: " + reply.getText());
  }

  static void readError(Channel channel) throws InvalidProtocolBufferException {
    try {
      TaskServiceGrpc.newBlockingStub(channel).getJob(GetJobRequest.newBuilder().setJobId("0".repeat(32)).build());
    } catch (StatusRuntimeException error) {
      var status = StatusProto.fromThrowable(error);
      for (var detail : status.getDetailsList()) {
        if (detail.is(ErrorInfo.class)) {
          var info = detail.unpack(ErrorInfo.class);
          System.out.printf("error: code %d, %s from %s%n", status.getCode(), info.getReason(), info.getDomain());
        }
      }
    }
  }

  static Channel withMetadata(Channel channel, Map<String, String> values) {
    var metadata = new Metadata();
    values.forEach((name, value) -> metadata.put(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER), value));
    return ClientInterceptors.intercept(channel, newAttachHeadersInterceptor(metadata));
  }

  static String newId() {
    return UUID.randomUUID().toString();
  }
}
