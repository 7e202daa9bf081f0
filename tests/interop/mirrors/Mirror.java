import io.grpc.MethodDescriptor;
import io.grpc.ServerServiceDefinition;
import io.grpc.netty.NettyServerBuilder;
import io.grpc.stub.ServerCalls;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;

/** A grpc-java server with its defaults, which sends back each message. Its argument is HOST:PORT. */
public class Mirror {
  static class Raw implements MethodDescriptor.Marshaller<byte[]> {
    public InputStream stream(byte[] message) {
      return new ByteArrayInputStream(message);
    }

    public byte[] parse(InputStream message) {
      try {
        return message.readAllBytes();
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
    }
  }

  public static void main(String[] args) throws Exception {
    var method = MethodDescriptor.newBuilder(new Raw(), new Raw())
        .setType(MethodDescriptor.MethodType.BIDI_STREAMING)
        .setFullMethodName("test.mirror.v1.MirrorService/Plain")
        .build();
    var service = ServerServiceDefinition.builder("test.mirror.v1.MirrorService")
        .addMethod(method, ServerCalls.asyncBidiStreamingCall(replies -> replies))
        .build();
    var address = args[0].split(":");
    NettyServerBuilder.forAddress(new InetSocketAddress(address[0], Integer.parseInt(address[1])))
        .addService(service)
        .build()
        .start()
        .awaitTermination();
  }
}
