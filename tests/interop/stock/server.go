// A grpc-go server with its own reflection. Its arguments are HOST:PORT and a compression, or "none".
package main

import (
	"context"
	"log"
	"net"
	"os"

	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/reflection"
	"google.golang.org/protobuf/types/known/anypb"
	"stock/extra"
	"stock/notes"
)

type keeper struct{ notes.UnimplementedNotesServer }

func (keeper) Keep(_ context.Context, note *notes.Note) (_ *notes.Note, err error) {
	if note.Title == "extra" {
		note.Attachment, err = anypb.New(&extra.Extra{Remark: "late"})
	}
	return note, err
}

func main() {
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var options []grpc.ServerOption
	if os.Args[2] == "gzip" {
		options = append(options, grpc.RPCCompressor(grpc.NewGZIPCompressor()))
	}
	server := grpc.NewServer(options...)
	notes.RegisterNotesServer(server, keeper{})
	reflection.Register(server)
	log.Fatal(server.Serve(listener))
}
