package main

import (
	"context"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/daemon/logqueue"
)

// runsHosts is the annotation of the commands that run hosts.
const runsHosts = "runs hosts"

// A hostProcess is what a command that runs hosts needs of its process: output
// that never holds a host up, and signals that do not end one unannounced.
type hostProcess struct {
	stdout, stderr *logqueue.Writer
	onTerminal     bool
	hangups        chan os.Signal
}

type hostProcessKey struct{}

// prepareForHosts puts queues before cmd's output. The caller closes the result
// after the command's last line, which may be its error.
func prepareForHosts(cmd *cobra.Command) *hostProcess {
	p := &hostProcess{
		stdout: logqueue.New(cmd.OutOrStdout()), stderr: logqueue.New(cmd.ErrOrStderr()),
		onTerminal: cmdline.IsTerminal(cmd.ErrOrStderr()), hangups: make(chan os.Signal, 1),
	}
	cmd.SetOut(p.stdout)
	cmd.SetErr(p.stderr)
	cmd.SetContext(context.WithValue(cmd.Context(), hostProcessKey{}, p))
	log.SetOutput(p.stderr) // libraries warn through it
	signal.Ignore(outputSignals...)
	signal.Notify(p.hangups, syscall.SIGHUP)
	return p
}

func processOf(cmd *cobra.Command) *hostProcess {
	p, _ := cmd.Context().Value(hostProcessKey{}).(*hostProcess)
	return p
}

func (p *hostProcess) close() {
	p.stdout.Close()
	p.stderr.Close()
}

// logger returns the hosts' log, which also says when lines of it were dropped.
func (p *hostProcess) logger(level slog.Leveler, asJSON bool) *slog.Logger {
	options := &slog.HandlerOptions{Level: level}
	logger := slog.New(slog.NewTextHandler(p.stderr, options))
	if asJSON {
		logger = slog.New(slog.NewJSONHandler(p.stderr, options))
	}
	p.stderr.OnDrop(func(lines int) { logger.Error("standard error did not take all of the log", "dropped_lines", lines) })
	return logger
}

// onHangup calls handle for each SIGHUP, and for one that came earlier, until stop
// is called. A handler that is stuck on a file does not hold up stop.
func (p *hostProcess) onHangup(handle func()) (stop func()) {
	stopped := make(chan struct{})
	go func() {
		for {
			select {
			case <-p.hangups:
				handle()
			case <-stopped:
				return
			}
		}
	}()
	return sync.OnceFunc(func() { close(stopped) })
}
