// A grpc-go server with its defaults, which sends back each message. Its argument is HOST:PORT.
package main

import (
	"io"
	"log"
	"net"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

func mirror(_ any, stream grpc.ServerStream) error {
	for {
		// It keeps the fields that it does not know.
		message := &emptypb.Empty{}
		if err := stream.RecvMsg(message); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.SendMsg(message); err != nil {
			return err
		}
	}
}

func main() {
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	method := grpc.StreamDesc{StreamName: "Plain", Handler: mirror, ServerStreams: true, ClientStreams: true}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "test.mirror.v1.MirrorService", Streams: []grpc.StreamDesc{method}}, nil)
	log.Fatal(server.Serve(listener))
}
