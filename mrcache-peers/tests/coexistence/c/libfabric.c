/* libfabric's verbs provider, connected to itself at the guest's address. The judge is an RDMA
 * read. libfabric patches libc when the domain opens, and puts the old bytes back when it closes. */
#include "peer.h"
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <string.h>
#include <unistd.h>

static const char GUEST[] = "192.0.2.1";

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *events;
static struct fid_cq *completions;
static struct fid_pep *listener;
static struct fid_ep *reader, *target;
static struct fid_mr *inbox_mr;
static uint64_t inbox;
static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;

static struct fid_ep *endpoint(struct fi_info *info) {
    struct fid_ep *ep;
    MUST(fi_endpoint(domain, info, &ep, NULL));
    MUST(fi_ep_bind(ep, &events->fid, 0));
    MUST(fi_ep_bind(ep, &completions->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(ep));
    return ep;
}

static struct fi_info *await(uint32_t wanted) {
    struct fi_eq_cm_entry entry;
    uint32_t event;
    MUST(fi_eq_sread(events, &event, &entry, sizeof entry, -1, 0) < 0);
    MUST(event != wanted);
    return entry.info;
}

void peer_open(const struct pins *unused) {
    (void)unused;
    struct fi_info *hints = fi_allocinfo(), *server, *client;
    char port[8];
    snprintf(port, sizeof port, "%d", 10000 + getpid() % 20000);
    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_MSG;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup("verbs");
    MUST(fi_getinfo(FI_VERSION(1, 13), GUEST, port, FI_SOURCE, hints, &server));
    MUST(fi_getinfo(FI_VERSION(1, 13), GUEST, port, 0, hints, &client));
    MUST(fi_fabric(server->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, server, &domain, NULL));
    MUST(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
    MUST(fi_cq_open(domain, &queue, &completions, NULL));

    MUST(fi_passive_ep(fabric, server, &listener, NULL));
    MUST(fi_pep_bind(listener, &events->fid, 0));
    MUST(fi_listen(listener));
    reader = endpoint(client);
    MUST(fi_connect(reader, client->dest_addr, NULL, 0));
    target = endpoint(await(FI_CONNREQ));
    MUST(fi_accept(target, NULL, 0));
    await(FI_CONNECTED);
    await(FI_CONNECTED);
    MUST(fi_mr_reg(domain, &inbox, sizeof inbox, FI_READ, 0, 0, 0, &inbox_mr, NULL));
}

struct sight peer_look(void *addr, size_t len) {
    struct fid_mr *mr;
    struct fi_cq_entry done;
    MUST(fi_mr_reg(domain, addr, len, FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
    pthread_mutex_lock(&reading);
    MUST(fi_read(reader, &inbox, sizeof inbox, fi_mr_desc(inbox_mr), 0, (uintptr_t)addr,
                 fi_mr_key(mr), NULL));
    ssize_t count;
    while ((count = fi_cq_sread(completions, &done, 1, NULL, 100)) == -FI_EAGAIN) {}
    MUST(count - 1);
    struct sight sight = {fi_mr_key(mr), inbox};
    pthread_mutex_unlock(&reading);
    MUST(fi_close(&mr->fid));
    return sight;
}

void peer_close(void) {
    fid_t all[] = {&inbox_mr->fid,    &reader->fid, &target->fid, &listener->fid,
                   &completions->fid, &events->fid, &domain->fid, &fabric->fid};
    for (size_t index = 0; index < sizeof all / sizeof *all; index++) MUST(fi_close(all[index]));
}
