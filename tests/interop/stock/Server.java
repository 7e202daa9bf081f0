import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.ServerCallHandler;
import io.grpc.ServerInterceptor;
import io.grpc.netty.NettyServerBuilder;
import io.grpc.protobuf.services.ProtoReflectionService;
import io.grpc.stub.StreamObserver;
import java.net.InetSocketAddress;
import stock.Note;
import stock.NotesGrpc;

/** A grpc-java server with its own reflection. Its arguments are HOST:PORT and a compression, or "none". */
public class Server {
  static class Keeper extends NotesGrpc.NotesImplBase {
    public void keep(Note note, StreamObserver<Note> replies) {
      replies.onNext(note);
      replies.onCompleted();
    }
  }

  record Compressing(String name) implements ServerInterceptor {
    public <Q, R> ServerCall.Listener<Q> interceptCall(ServerCall<Q, R> call, Metadata headers, ServerCallHandler<Q, R> next) {
      call.setCompression(name.equals("none") ? "identity" : name);
      return next.startCall(call, headers);
    }
  }

  public static void main(String[] args) throws Exception {
    var address = args[0].split(":");
    NettyServerBuilder.forAddress(new InetSocketAddress(address[0], Integer.parseInt(address[1])))
        .addService(new Keeper())
        .addService(ProtoReflectionService.newInstance())
        .intercept(new Compressing(args[1]))
        .build()
        .start()
        .awaitTermination();
  }
}
