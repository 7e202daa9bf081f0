// A tour of Tidegate's API. Run `buf generate` and `go mod tidy` first, and set TIDEGATE_TOKEN.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	echov1 "example.com/tour/gen/echo/v1"
	handshakev1 "example.com/tour/gen/tidegate/handshake/v1"
	journalv1 "example.com/tour/gen/tidegate/journal/v1"
	tasksv1 "example.com/tour/gen/tidegate/tasks/v1"
)

func main() {
	endpoint := os.Getenv("TIDEGATE_ENDPOINT")
	if endpoint == "" {
		endpoint = "127.0.0.1:7400"
	}
	conn := must(grpc.Dial(endpoint, grpc.WithInsecure()))
	defer conn.Close()

	open := context.Background()
	authorized := metadata.AppendToOutgoingContext(open, "authorization", "Bearer "+os.Getenv("TIDEGATE_TOKEN"))
	handshake(open, conn)
	appendAndFollow(authorized, conn)
	runJob(authorized, conn)
	durableCall(open, conn)
	readError(authorized, conn)
}

func handshake(ctx context.Context, conn *grpc.ClientConn) {
	request := &handshakev1.HandshakeRequest{Service: "tidegate.journal.v1.JournalService", MinVersion: 1, MaxVersion: 1}
	agreed := must(handshakev1.NewHandshakeServiceClient(conn).Handshake(ctx, request))
	fmt.Println("handshake: version", agreed.Version)
}

func appendAndFollow(ctx context.Context, conn *grpc.ClientConn) {
	journals := journalv1.NewJournalServiceClient(conn)
	name := "example-" + newID()
	must(journals.CreateJournal(ctx, &journalv1.CreateJournalRequest{Journal: name}))

	ctx, stopFollowing := context.WithCancel(ctx)
	defer stopFollowing()
	follower := must(journals.Read(ctx, &journalv1.ReadRequest{Journal: name, Follow: true}))
	for _, data := range []string{"first", "second"} {
		// With a request id, sending an append again never stores it twice.
		must(journals.Append(ctx, &journalv1.AppendRequest{Journal: name, Records: [][]byte{[]byte(data)}, RequestId: newID()}))
		for _, record := range must(follower.Recv()).Records {
			fmt.Printf("record %d: %s\n", record.Sequence, record.Data)
		}
	}
}

func runJob(ctx context.Context, conn *grpc.ClientConn) {
	tasks := tasksv1.NewTaskServiceClient(conn)
	task := &tasksv1.TaskSpec{Work: &tasksv1.TaskSpec_Command{Command: &tasksv1.Command{Argv: []string{"echo", "hello"}}}}
	jobID := must(tasks.SubmitJob(ctx, &tasksv1.SubmitJobRequest{RequestId: newID(), Tasks: []*tasksv1.TaskSpec{task}})).JobId

	fmt.Println("job:", must(tasks.WaitJob(ctx, &tasksv1.WaitJobRequest{JobId: jobID})).Job.State)
	parts := must(tasks.ReadOutput(ctx, &tasksv1.ReadOutputRequest{JobId: jobID}))
	fmt.Print("output: ")
	for part, err := parts.Recv(); err != io.EOF; part, err = parts.Recv() {
		for _, chunk := range must(part, err).Chunks {
			os.Stdout.Write(chunk.Data)
		}
	}
}

func durableCall(ctx context.Context, conn *grpc.ClientConn) {
	// An ordinary stub of your own service. Only the metadata is new.
	ctx = metadata.AppendToOutgoingContext(ctx, "tidegate-durable", "wait", "idempotency-key", newID())
	reply := must(echov1.NewEchoServiceClient(conn).Echo(ctx, &echov1.EchoRequest{Text: "kept"}))
	fmt.Println("durable call:", reply.Text)
}

func readError(ctx context.Context, conn *grpc.ClientConn) {
	_, err := tasksv1.NewTaskServiceClient(conn).GetJob(ctx, &tasksv1.GetJobRequest{JobId: strings.Repeat("0", 32)})
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			fmt.Printf("error: code %d, %s from %s\n", failure.Code(), info.GetReason(), info.GetDomain())
		}
	}
}

func newID() string {
	id := make([]byte, 16)
	must(rand.Read(id))
	return hex.EncodeToString(id)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
